"""A table's rows, as a notebook shows them and as pandas holds them."""

from dataclasses import asdict
from typing import Any

from fl_naf.errors import InputError
from fl_naf.report.main_table import main_table
from fl_naf.report.rows import Row
from fl_naf.report.wording import label


class Rows(list[Row]):
    """A list of `Row`, which a notebook shows as the main table.

    Examples
    --------
    >>> rows = Rows([Row("a", "public", loss=4.4), Row("b", "unprotected", loss=4.1)])
    >>> rows.to_dataframe()
             method  loss
    name
    a        public   4.4
    b   unprotected   4.1
    """

    def to_dataframe(self) -> Any:
        """A pandas `DataFrame`, indexed by name, with every field that some row has."""
        try:
            import pandas
        except ModuleNotFoundError:
            raise InputError("A DataFrame needs pandas. Install fl-naf with that extra.") from None
        frame = pandas.DataFrame(map(asdict, self), columns=list(Row.__dataclass_fields__))
        return frame.set_index("name").dropna(axis="columns", how="all")

    def _repr_html_(self) -> str:
        from fl_naf.report.page import templates

        table = main_table(self, label=label, keep={row.name for row in self})
        return templates().get_template("table.html").module.show(table)  # type: ignore[attr-defined]
