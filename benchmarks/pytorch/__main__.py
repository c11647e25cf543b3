from benchmarks.pytorch.comparison import main

main()
