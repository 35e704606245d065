from torchrec_ext.cli import main

main()
