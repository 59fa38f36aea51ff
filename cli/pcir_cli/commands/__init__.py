"""The subcommands of `pcir`, a file each."""
