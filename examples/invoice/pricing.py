"""Amounts in euros, rounded to the cent."""

from decimal import ROUND_HALF_UP, Decimal

from orders import Line

VAT_PERCENT = {"DE": 19, "FR": 20, "NL": 21}


def to_cents(amount: Decimal) -> Decimal:
    return amount.quantize(Decimal("0.01"), ROUND_HALF_UP)


def amount_of(line: Line) -> Decimal:
    return to_cents(line.price * line.quantity)


def vat_on(net: Decimal, country: str) -> Decimal:
    return to_cents(net * VAT_PERCENT[country] / 100)
