"""The handler's input and result. Their annotations are its schemas."""

from dataclasses import dataclass
from datetime import date
from decimal import Decimal
from typing import Annotated, Literal


@dataclass
class Line:
    item: str
    price: Annotated[Decimal, "The price of one, in euros and before tax."]
    quantity: int = 1

    def __post_init__(self) -> None:
        if self.quantity < 1:
            raise ValueError("the quantity must be at least 1")


@dataclass
class Order:
    customer: str
    country: Literal["DE", "FR", "NL"]
    ordered: date
    lines: list[Line]


@dataclass
class Invoice:
    total: Decimal
    due: date
    text: str
