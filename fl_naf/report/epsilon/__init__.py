"""What `fl-naf table` prints, draws and checks."""
