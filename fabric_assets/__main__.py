from fabric_assets.cli import main

main()
