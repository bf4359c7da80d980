"""The web page. It reads only through the readers, and writes nothing."""
