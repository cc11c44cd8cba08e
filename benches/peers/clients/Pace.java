import java.io.IOException;
import java.util.Arrays;
import java.util.concurrent.locks.LockSupport;
import org.apache.kafka.clients.producer.Callback;
import org.apache.kafka.clients.producer.Producer;
import org.apache.kafka.clients.producer.ProducerRecord;

/**
 * Pace BROKERS FILE RATE (TOPIC COUNT)...: sends a file's first deliveries to each topic in turn, RATE a second.
 *
 * <p>A record's timestamp is the time at which it was due, so a stall here counts as latency. For the last topic it
 * prints the rate achieved, and the 99th percentile of the milliseconds from that time to the broker's answer.
 */
public final class Pace {
    private static final int SAMPLED = 97;

    public static void main(String[] arguments) throws IOException {
        String figures = "";
        try (var producer = Load.producer(arguments[0], "none", 64 << 10, 3)) {
            for (int at = 3; at < arguments.length; at += 2) {
                try (var lines = new Lines(arguments[1])) {
                    int count = Integer.parseInt(arguments[at + 1]);
                    figures = new Pace(producer, lines, arguments[at], count).run(Long.parseLong(arguments[2]));
                }
            }
        }
        System.out.println(figures);
    }

    private final Producer<byte[], byte[]> producer;
    private final Lines lines;
    private final String topic;
    private final int count;
    private final long[] waits;
    private int sent;

    private Pace(Producer<byte[], byte[]> producer, Lines lines, String topic, int count) {
        this.producer = producer;
        this.lines = lines;
        this.topic = topic;
        this.count = count;
        waits = new long[(count + SAMPLED - 1) / SAMPLED];
    }

    private String run(long rate) throws IOException {
        producer.partitionsFor(topic);
        long start = System.currentTimeMillis();
        long startNanos = System.nanoTime();
        while (sent < count) {
            LockSupport.parkNanos(1_000_000);
            long due = Math.min(count, (System.nanoTime() - startNanos) * rate / 1_000_000_000);
            while (sent < due) {
                send(start + sent * 1000L / rate);
            }
        }
        producer.flush();
        long achieved = count * 1_000_000_000L / (System.nanoTime() - startNanos);
        Arrays.sort(waits);
        return achieved + " " + waits[waits.length * 99 / 100];
    }

    private void send(long time) throws IOException {
        int index = sent++;
        Callback answered = index % SAMPLED != 0 ? Load::check : (record, error) -> {
            Load.check(record, error);
            waits[index / SAMPLED] = System.currentTimeMillis() - time;
        };
        producer.send(new ProducerRecord<>(topic, null, time, lines.key(), lines.value()), answered);
    }
}
