from pcir_cli.commands.evaluate import compare as compare
