from es_harness.cli import main

main()
