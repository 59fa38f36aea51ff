from pcir_cli.main import main

main()
