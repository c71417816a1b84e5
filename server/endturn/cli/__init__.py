"""The `endturn` command: one file per subcommand, and the wiring of the layers below."""
