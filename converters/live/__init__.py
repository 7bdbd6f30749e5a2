"""Export a model from a running training job, and load weights into one. This needs torch.

local.py, *_ranks.py   each rank describes its share, and the shares become a catalogue
plan.py                the catalogue becomes an `HfModel` whose pieces lie in the ranks' memory
live_model.py          each call finds its plan, and compares the ranks' copies
schedule.py            the pieces are put in buckets, each with a sender and its receivers
exchange.py            the buckets travel, for stream.py, save.py, deltas.py and load.py
"""
