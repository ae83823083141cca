//! Prices an order.
//!
//! ```sh
//! cargo build --release --target wasm32-wasip2
//! handler run target/wasm32-wasip2/release/invoice.wasm --input '{"items": [{"sku": "tea", "cents": 450, "count": 2}]}'
//! ```

use serde::{Deserialize, Serialize};

#[derive(Deserialize)]
struct Order {
    items: Vec<Item>,
}

#[derive(Deserialize)]
struct Item {
    sku: String,
    cents: u32,
    count: u16,
}

#[derive(Debug, PartialEq, Serialize)]
struct Invoice {
    lines: usize,
    total_cents: u64,
}

fn price(order: Order) -> Result<Invoice, String> {
    if let Some(item) = order.items.iter().find(|item| item.count == 0) {
        return Err(format!("{} has a count of 0", item.sku));
    }
    let total_cents = order.items.iter().map(|item| u64::from(item.cents) * u64::from(item.count)).sum();
    Ok(Invoice { lines: order.items.len(), total_cents })
}

handler_guest::export!(price);

#[cfg(test)]
mod tests {
    use super::*;

    fn tea(count: u16) -> Order {
        Order { items: vec![Item { sku: "tea".into(), cents: 450, count }] }
    }

    #[test]
    fn multiplies_price_by_count() {
        assert_eq!(price(tea(2)), Ok(Invoice { lines: 1, total_cents: 900 }));
    }

    #[test]
    fn refuses_an_empty_line() {
        assert_eq!(price(tea(0)), Err("tea has a count of 0".into()));
    }
}
