from datetime import timedelta
from decimal import Decimal
from pathlib import Path

from jinja2 import Environment, FileSystemLoader, StrictUndefined
from orders import Invoice, Order
from pricing import amount_of, vat_on

TIME_TO_PAY = timedelta(days=30)
# The working directory is the call's scratch folder, so the template is found from this file.
TEMPLATES = Environment(loader=FileSystemLoader(Path(__file__).parent), undefined=StrictUndefined, trim_blocks=True)


def handler(order: Order) -> Invoice:
    """Prices an order with its country's VAT, and writes the invoice."""
    rows = [(line, amount_of(line)) for line in order.lines]
    net = sum((amount for _, amount in rows), Decimal(0))
    vat, due = vat_on(net, order.country), order.ordered + TIME_TO_PAY
    text = TEMPLATES.get_template("invoice.txt.j2").render(order=order, rows=rows, vat=vat, total=net + vat, due=due)
    return Invoice(total=net + vat, due=due, text=text)
