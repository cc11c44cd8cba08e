import java.util.HashSet;
import java.util.Set;

/** The figures that are checked against DuckDB's. They are kept as orders change, which spares a peer a last scan. */
final class Totals {
    private long orders;
    private long versions;
    private long totalCents;
    private long itemCount;
    private long paidCents;
    private final Set<Integer> days = new HashSet<>();
    private long grossCents;
    private long refundsCents;

    /** Delivers an event, and returns the order's new state, or null if that is as before. */
    byte[] deliver(byte[] state, Event event, Order.Finance finance) {
        var order = new Order(state);
        count(order, -1);
        boolean changed = order.deliver(event, finance);
        count(order, 1);
        return changed ? order.state() : null;
    }

    private void count(Order order, int sign) {
        orders += order.version() > 0 ? sign : 0;
        versions += sign * order.version();
        totalCents += sign * order.get(Order.TOTAL_CENTS);
        itemCount += sign * order.get(Order.ITEM_COUNT);
        paidCents += sign * order.get(Order.PAID_CENTS);
    }

    void addDay(int day, long gross, long refunds) {
        days.add(day);
        grossCents += gross;
        refundsCents += refunds;
    }

    synchronized void add(Totals part) {
        orders += part.orders;
        versions += part.versions;
        totalCents += part.totalCents;
        itemCount += part.itemCount;
        paidCents += part.paidCents;
        days.addAll(part.days);
        grossCents += part.grossCents;
        refundsCents += part.refundsCents;
    }

    @Override
    public synchronized String toString() {
        return "%d %d %d %d %d %d %d %d".formatted(
                orders, versions, totalCents, itemCount, paidCents, days.size(), grossCents, refundsCents);
    }
}
