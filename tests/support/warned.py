"""Picks recordkit's own warnings out of those that a test has caught."""

from recordkit.errors import RecordkitWarning

# The first comes whenever the garbage collector finds an earlier test's unused recorder, and the
# others when the machine is busy.
_AT_ANY_MOMENT = (
    "A recorder is closing",
    "A commit of the recording took",
    "The env is waiting for the recorder",
)


def our_messages(caught):
    messages = [str(it.message) for it in caught if issubclass(it.category, RecordkitWarning)]
    return [message for message in messages if not message.startswith(_AT_ANY_MOMENT)]


def our_count(caught):
    return len(our_messages(caught))
