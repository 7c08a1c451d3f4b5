"""What one step reports about one request: an int32 block `[FIELDS, width]`.

This is all that goes from the device to the host, and from the last pipeline rank to the others.
"""

import enum

# The beams that go on, best first. A dead beam has token 0, source 0 and score -inf.
TOKEN = 0
SOURCE = 1  # the beam that it extends
SCORE = 2  # float32 bits: the sum of its log-probabilities
# The best `width` candidates, in rank order. All four fields are 0 for one that did not end.
END_KIND = 3
END_TOKEN = 4
END_SOURCE = 5
END_SCORE = 6  # float32 bits, before the length penalty
#: Every column holds the request's `Progress` flags.
PROGRESS = 7
FIELDS = 8


class Ending(enum.IntEnum):
    NONE = 0
    TOKEN = 1  # the end token or a stop token
    STRING = 2
    LENGTH = 3


class Progress(enum.IntFlag):
    SOME_ENDED = 1
    DONE = 2
    NOT_A_NUMBER = 4  # a live beam's logits held NaN or +inf; comes with DONE
