import { z } from "zod";

export enum Service {
  Standard = "standard",
  Express = "express",
}

const parcel = z.object({
  kg: z.number().positive().max(31.5),
});

export const shipment = z.object({
  country: z
    .string()
    .regex(/^[A-Z]{2}$/)
    .describe("The destination's ISO 3166 code, such as FR."),
  service: z.enum(Service).default(Service.Standard),
  parcels: z.array(parcel).min(1),
});

export const quote = z.object({ cents: z.int(), days: z.int() });

export type Parcel = z.infer<typeof parcel>;
export type Shipment = z.infer<typeof shipment>;
export type Quote = z.infer<typeof quote>;
