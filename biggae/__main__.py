from biggae.cli import main

main()
