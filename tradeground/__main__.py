from tradeground.cli.main import main

main()
