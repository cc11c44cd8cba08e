import static org.apache.flink.api.common.typeinfo.PrimitiveArrayTypeInfo.BYTE_PRIMITIVE_ARRAY_TYPE_INFO;
import static org.apache.flink.api.common.typeinfo.PrimitiveArrayTypeInfo.LONG_PRIMITIVE_ARRAY_TYPE_INFO;

import java.nio.ByteBuffer;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import org.apache.flink.api.common.state.ListState;
import org.apache.flink.api.common.state.ListStateDescriptor;
import org.apache.flink.api.common.state.ValueState;
import org.apache.flink.api.common.state.ValueStateDescriptor;
import org.apache.flink.runtime.state.FunctionInitializationContext;
import org.apache.flink.runtime.state.FunctionSnapshotContext;
import org.apache.flink.streaming.api.checkpoint.CheckpointedFunction;
import org.apache.flink.streaming.api.functions.KeyedProcessFunction;
import org.apache.flink.util.Collector;

/** Keeps orders in keyed state, and this subtask's share of finance_daily in operator state: a reader adds them. */
public final class Fold extends KeyedProcessFunction<String, byte[], Void>
        implements CheckpointedFunction, Order.Finance {
    static final Totals ALL = new Totals();

    private transient Totals totals;
    private transient ValueState<byte[]> order;
    private transient Map<Integer, long[]> days;
    private transient ListState<long[]> savedDays;

    @Override
    public void initializeState(FunctionInitializationContext context) throws Exception {
        totals = new Totals();
        days = new HashMap<>();
        order = context.getKeyedStateStore()
                .getState(new ValueStateDescriptor<>("orders", BYTE_PRIMITIVE_ARRAY_TYPE_INFO));
        savedDays = context.getOperatorStateStore()
                .getListState(new ListStateDescriptor<>("days", LONG_PRIMITIVE_ARRAY_TYPE_INFO));
        for (long[] row : savedDays.get()) {
            add((int) row[0], row[1], row[2]);
        }
    }

    @Override
    public void processElement(byte[] bytes, Context context, Collector<Void> out) throws Exception {
        var from = ByteBuffer.wrap(bytes);
        int keyLength = from.getChar();
        byte[] state = totals.deliver(order.value(), Event.read(from.position(2 + keyLength)), this);
        if (state != null) {
            order.update(state);
        }
    }

    @Override
    public void add(int day, long gross, long refunds) {
        long[] row = days.computeIfAbsent(day, key -> new long[] {key, 0, 0});
        row[1] += gross;
        row[2] += refunds;
    }

    @Override
    public void snapshotState(FunctionSnapshotContext context) throws Exception {
        savedDays.update(List.copyOf(days.values()));
    }

    @Override
    public void close() {
        days.forEach((day, row) -> totals.addDay(day, row[1], row[2]));
        ALL.add(totals);
    }
}
