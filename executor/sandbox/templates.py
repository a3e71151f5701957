"""Which libraries each template loads, and which template suits some code.

A fork costs by the size of its template, so there are three. A wrong guess costs only time.
"""

import re

LEAN, DATA, FULL = "lean", "data", "full"

_DATA = ["numpy", "numpy.random", "pandas", "matplotlib.pyplot", "PIL.Image", "threadpoolctl"]
_FULL = [
    *("scipy.stats", "scipy.optimize", "scipy.integrate", "scipy.interpolate", "seaborn", "sympy"),
    *("sklearn.cluster", "sklearn.datasets", "sklearn.decomposition", "sklearn.ensemble"),
    *("sklearn.linear_model", "sklearn.metrics", "sklearn.model_selection", "sklearn.pipeline"),
    *("sklearn.preprocessing", "openpyxl"),
]
# From the smallest to the largest.
LIBRARIES = {LEAN: [], DATA: _DATA, FULL: _DATA + _FULL}

_WANTS = {
    FULL: re.compile("scipy|seaborn|sympy|sklearn|statsmodels|openpyxl|_excel"),
    DATA: re.compile("numpy|pandas|matplotlib|pylab|PIL|pyarrow"),
}


def guess(code: str) -> str:
    # Imports stand near the top, and searching a megabyte would hold up other calls.
    return next((name for name, words in _WANTS.items() if words.search(code, 0, 1 << 16)), LEAN)
