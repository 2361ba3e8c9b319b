from gpuloader._cli import main

main()
