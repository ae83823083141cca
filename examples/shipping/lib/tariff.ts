import { readFileSync } from "node:fs";
import { type Parcel, Service } from "./schemas.js";

interface Zone {
  countries: string[];
  baseCents: number;
  centsPerKg: number;
  days: number;
}

// The working directory is the call's scratch folder, so the rates are found from this file.
const zones: Record<string, Zone> = JSON.parse(readFileSync(new URL("../rates.json", import.meta.url), "utf8"));

export function zoneOf(country: string): Zone {
  return Object.values(zones).find((zone) => zone.countries.includes(country)) ?? zones.world;
}

/** An express parcel costs twice as much, and takes half the time. */
export class Tariff {
  constructor(
    private readonly zone: Zone,
    private readonly service: Service,
  ) {}

  private get speed(): number {
    return this.service === Service.Express ? 2 : 1;
  }

  get days(): number {
    return Math.ceil(this.zone.days / this.speed);
  }

  centsFor(parcel: Parcel): number {
    return (this.zone.baseCents + Math.ceil(parcel.kg) * this.zone.centsPerKg) * this.speed;
  }
}
