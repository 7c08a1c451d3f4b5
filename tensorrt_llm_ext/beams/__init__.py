"""Beam search, token for token as in `transformers`.

The device keeps only what choosing the next beams needs (`state`), and reports each step as a few numbers
per beam (`news`). The host strings those together into hypotheses (`trellis`). A host drives it through
`searcher.BeamSearcher`, with one `search.Search` per request.
"""
