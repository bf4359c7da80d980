"""The server behind the web page. It reads through the readers, and writes only labels."""
