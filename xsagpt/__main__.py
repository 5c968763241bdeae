from xsagpt.cli import main

main()
