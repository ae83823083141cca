/**
 * Words the totals of summarise.py as a chat message.
 * @param {{orders: number, total: string, regions: Record<string, string>}} sales
 */
exports.handler = ({ orders, total, regions }) => {
  const [best] = Object.entries(regions).sort(([, a], [, b]) => Number(b) - Number(a));
  if (!best) return { text: "No orders." };
  const share = Math.round((100 * Number(best[1])) / Number(total));
  return { text: `${orders} orders brought ${total}; ${best[0]} leads with ${share}%.` };
};
