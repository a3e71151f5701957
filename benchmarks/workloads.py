"""The code that is timed. Each runs as it stands in a sandbox and under `python -c`."""

from dataclasses import dataclass
from typing import Any

from executor import Client, Session


@dataclass(frozen=True)
class Workload:
    code: str
    target: float  # times faster than a new nsjail
    rounds: int
    # What the baseline adds, to do what a cell's end does.
    ending: str = ""


PRINT = Workload("print(1)", 10, 300)
PANDAS = Workload("import pandas as pd\nprint(pd.DataFrame({'x': range(1000)}).describe())", 50, 30)
PLOT = Workload(
    "import matplotlib.pyplot as plt\nplt.plot([3, 1, 4]);",
    7,
    20,
    "\nimport io; plt.savefig(io.BytesIO(), format='png')",
)
ONE_AT_A_TIME = {
    "print(1)": PRINT,
    "pandas": PANDAS,
    "plot": PLOT,
    "scipy.stats": Workload("from scipy import stats\nprint(stats.norm.cdf(1))", 5, 7),
    "seaborn": Workload(
        "import seaborn as sns\nsns.histplot([1, 2, 2]);",
        5,
        7,
        "\nimport io, matplotlib.pyplot as plt; plt.savefig(io.BytesIO(), format='png')",
    ),
    "scikit-learn": Workload(
        "from sklearn.linear_model import LinearRegression\n"
        "print(LinearRegression().fit([[0], [1]], [1, 3]).coef_)",
        100,
        7,
    ),
    # Not what the template warms up with, whose result sympy has cached.
    "sympy": Workload(
        "import sympy\nt = sympy.Symbol('t')\nprint(sympy.diff(t * sympy.cos(t)))", 50, 7
    ),
}
NOISE = "import os\nwhile True: os.write(1, b'x' * 65536)"


def run(runner: Client | Session, code: str, **options: Any) -> None:
    """A call that failed must not count as a fast one."""
    result = runner.run(code, **options)
    assert result.ok, result.code_output
