from crux_local.cli import main

main()
