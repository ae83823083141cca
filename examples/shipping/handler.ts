import { type Quote, quote, type Shipment, shipment } from "./lib/schemas.js";
import { Tariff, zoneOf } from "./lib/tariff.js";

export const inputSchema = shipment;
export const outputSchema = quote;

/** Quotes the price and the delivery time for parcels that are sent from Germany. */
export function handler({ country, service, parcels }: Shipment): Quote {
  const tariff = new Tariff(zoneOf(country), service);
  return { cents: parcels.reduce((sum, parcel) => sum + tariff.centsFor(parcel), 0), days: tariff.days };
}
