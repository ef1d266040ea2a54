"""Models of which only a part changes, as when adapters are trained on a frozen base.

The tensors that an update leaves out are its frozen part, which is named by its digest. A site fetches, holds and
stores that part once, and every later model only refers to it. The rest is the changing part.

split_model.py   a model as those two parts; it is a `Packed`, so code that does not know of parts sees the whole
selection.py     reading some of a model's tensors as if they were all
replacing.py     a model with new values for some tensors, for a workflow that takes its own steps
known_parts.py   the frozen parts that one site has, and how it comes by one that it lacks
"""
