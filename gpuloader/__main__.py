from gpuloader.cli import main

main()
