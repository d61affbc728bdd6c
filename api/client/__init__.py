"""The client side: connecting to a server, starting one as a child process, and timing it and its peers."""
