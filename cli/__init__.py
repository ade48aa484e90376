"""The command line. Its modules import little until a command runs, so that help is quick."""
