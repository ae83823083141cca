"""The projects under examples/, with packages from the registries that this machine is set up for."""

import json
import re

import pytest
from conftest import ROOT
from registry import machines_own_registries
from serving import Server

pytestmark = pytest.mark.timeout(900)
EXAMPLES = ROOT / "examples"
ORDER = json.loads((EXAMPLES / "invoice/order.json").read_text())
INVOICE = {
    "total": "54.15",
    "due": "2030-07-01",
    "text": "Invoice for Ada Lovelace\n3 x Notebook: 13.50\n1 x Fountain pen: 32.00\nVAT: 8.65\n"
    "Please pay EUR 54.15 by 2030-07-01.",
}
SHIPMENT = {"country": "FR", "parcels": [{"kg": 2.4}]}
QUOTE = {"cents": 1440, "days": 4}


@pytest.fixture
def handler(make_handler):
    runner = make_handler()
    runner.env |= machines_own_registries()
    return runner


def run(handler, name, value, *args):
    return handler.outcome(EXAMPLES / name, "--input", json.dumps(value), *args, timeout=800)


def test_the_invoice_with_each_python(handler, python):
    outcome = run(handler, "invoice", ORDER, "--python", python)
    assert (outcome["output"], outcome["warnings"]) == (INVOICE, []), outcome


def test_shipping_with_each_node(handler, node):
    outcome = run(handler, "shipping", SHIPMENT, "--node", node)
    assert (outcome["output"], outcome["warnings"]) == (QUOTE, []), outcome


@pytest.mark.parametrize(("name", "value", "output"), [("invoice", ORDER, INVOICE), ("shipping", SHIPMENT, QUOTE)])
def test_under_wasi(handler, name, value, output):
    outcome = run(handler, name, value, "--runtime", "wasi")
    assert outcome["output"] == output, outcome


def test_express_to_a_country_that_has_no_zone(handler):
    shipment = {"country": "JP", "service": "express", "parcels": [{"kg": 1}, {"kg": 0.2}]}
    assert run(handler, "shipping", shipment)["output"] == {"cents": 11680, "days": 5}


@pytest.mark.parametrize(
    ("name", "value", "place"),
    [
        ("invoice", ORDER | {"country": "XX"}, "country"),
        ("invoice", ORDER | {"lines": [{"item": "Ink", "price": "cheap"}]}, "lines[0].price"),
        ("invoice", ORDER | {"lines": [{"item": "Ink", "price": 1, "quantity": 0}]}, "lines[0]"),
        ("shipping", SHIPMENT | {"parcels": [{"kg": 1}, {"kg": 50}]}, "parcels[1].kg"),
    ],
)
def test_a_mismatch_names_its_place(handler, name, value, place):
    error = run(handler, name, value)["error"]
    assert error["kind"] == "invalid_request" and f" at {place}: " in error["message"], error


def test_a_server_describes_and_runs_them_once_their_packages_are_cached(handler):
    added = handler("cache", "add", EXAMPLES / "invoice", EXAMPLES / "shipping", timeout=800)
    assert added.returncode == 0, added.stderr
    server = Server(handler, "--handlers", EXAMPLES)
    assert server.request("POST", "/v1/handlers/invoice", ORDER).json["output"] == INVOICE
    assert server.request("POST", "/v1/handlers/shipping", SHIPMENT).json["output"] == QUOTE

    listed = {found["name"]: found for found in server.get("/v1/handlers").json["handlers"]}
    for name, start, required, output in [
        ("invoice", "Prices an order", ORDER, INVOICE),
        ("shipping", "Quotes the price", SHIPMENT, QUOTE),
    ]:
        assert listed[name]["description"].startswith(start)
        assert listed[name]["input_schema"]["required"] == list(required)
        assert listed[name]["output_schema"]["required"] == list(output)


@pytest.mark.parametrize("lock", ["invoice/uv.lock", "shipping/package-lock.json"])
def test_a_lock_file_names_only_public_registries(lock):
    hosts = set(re.findall(r'://([^/"]+)', (EXAMPLES / lock).read_text()))
    assert hosts <= {"pypi.org", "files.pythonhosted.org", "registry.npmjs.org", "github.com"}
