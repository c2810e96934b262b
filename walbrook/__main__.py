from walbrook.cli import main

main()
