"""Making an episode again: what is kept of a real env, and how it is drawn and restored.

While recording, a tracker (``tracking``, ``workers``) keeps the env's ``recipes``, ``starts``,
``poses`` and ``worlds``. Afterwards a ``script`` reads them back, a ``player`` takes a live env
through the episode, and a ``painter`` draws it in a process that ``drawn`` starts.
"""
