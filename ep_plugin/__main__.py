from ep_plugin.cli import main

main()
