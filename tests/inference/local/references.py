"""What sentence-transformers 6.3.0 computes for a few texts. Of each embedding, these are the first four numbers."""

from benchmarks.models import E5, MINILM

TEXTS = ["The cat sleeps on the sofa.", "Über 9,000 ships left 東京 in 1999!", "", "A longer text. " * 20]
EMBEDDINGS = {
    MINILM: [
        [0.16257, -0.0738, -0.02986, 0.04016],
        [0.05837, 0.0297, 0.0126, -0.00365],
        [-0.11884, 0.0483, -0.00255, -0.01101],
        [0.08224, -0.01727, 0.05882, -0.03931],
    ],
    E5: [
        [-0.01185, 0.03276, 0.03346, 0.0201],
        [-0.04374, 0.01547, 0.03918, -0.01744],
        [-0.08708, 0.00997, 0.05934, 0.011],
        [-0.09634, 0.02997, 0.00839, 0.02391],
    ],
}

QUERY = "How do I ripen a pear?"
DOCUMENTS = [
    "The Thames flows through London.",
    "Leave hard pears in a paper bag for a few days.",
    "A pear is a fruit.",
]
SCORES = [-11.2897, -0.40372, -0.50034]
