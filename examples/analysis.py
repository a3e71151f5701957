"""A data analysis as an agent does it: upload a workbook, look, slip, fix, plot and download.

Starts a private server, unless EXECUTOR_ADDRESS names one. The results go to ./outputs/.
"""

import io
import os

from openpyxl import Workbook

from executor import Client

LOOK = """\
import pandas as pd

sales = pd.read_excel("sales.xlsx", engine="calamine")
sales.head()"""

# The sheet has no such column. The model reads the error, and `sales` is still there.
SLIP = 'sales.groupby("region")["revenue"].sum()'

FIX = """\
sales["revenue"] = sales["units"] * sales["price"]
revenue = sales.pivot_table("revenue", index="month", columns="region", aggfunc="sum")
revenue.plot(title="Revenue by region", marker="o")
revenue.to_excel("revenue.xlsx")
revenue.sum()"""


def sample_workbook() -> bytes:
    workbook = Workbook()
    sheet = workbook.worksheets[0]
    sheet.append(["month", "region", "units", "price"])
    for month in range(1, 13):
        sheet.append([month, "Zürich", 100 + 10 * month, 20])
        sheet.append([month, "Αθήνα", 200 - 5 * month, 15])
        sheet.append([month, "東京", 50 + month**2, 25])
    workbook.save(content := io.BytesIO())
    return content.getvalue()


def main() -> None:
    client = Client() if os.environ.get("EXECUTOR_ADDRESS") else Client.local()
    with client, client.session() as session:
        session.upload(sample_workbook(), "sales.xlsx")

        for turn, code in enumerate([LOOK, SLIP, FIX], start=1):
            result = session.run(code)
            print(f"=== Turn {turn}\n{code}\n--- {result.status}\n{result.code_output}")

        # Small files come with the result too, and result.save() writes those and the plots.
        session.download("revenue.xlsx", "outputs/revenue.xlsx", overwrite=True)
        with open("outputs/revenue.png", "wb") as plot:
            plot.write(result.images[0].content or b"")
        print("Saved outputs/revenue.xlsx and outputs/revenue.png")


if __name__ == "__main__":
    main()
