from shardload._cli import main

main()
