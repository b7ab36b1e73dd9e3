from silofit.cli import main

main()
