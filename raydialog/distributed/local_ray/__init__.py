"""A Ray that we start ourselves, which never leaves this machine. It uses Ray's private names."""
