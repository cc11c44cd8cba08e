import static java.nio.charset.StandardCharsets.ISO_8859_1;
import static org.apache.flink.api.common.typeinfo.PrimitiveArrayTypeInfo.BYTE_PRIMITIVE_ARRAY_TYPE_INFO;

import java.nio.ByteBuffer;
import java.nio.file.Path;
import java.util.List;
import org.apache.flink.api.common.eventtime.WatermarkStrategy;
import org.apache.flink.api.common.typeinfo.TypeInformation;
import org.apache.flink.api.common.typeinfo.Types;
import org.apache.flink.configuration.Configuration;
import org.apache.flink.connector.kafka.source.KafkaSource;
import org.apache.flink.connector.kafka.source.enumerator.initializer.OffsetsInitializer;
import org.apache.flink.connector.kafka.source.reader.deserializer.KafkaRecordDeserializationSchema;
import org.apache.flink.streaming.api.environment.StreamExecutionEnvironment;
import org.apache.flink.util.Collector;
import org.apache.kafka.clients.consumer.ConsumerRecord;

/**
 * The orders pipeline in Flink: FlinkOrders BROKERS TOPIC THREADS FOLDER
 *
 * <p>The source parses, so the one shuffle carries only the key and the fields that the fold needs.
 */
public final class FlinkOrders {
    public static void main(String[] arguments) throws Exception {
        KafkaSource<byte[]> source = KafkaSource.<byte[]>builder()
                .setBootstrapServers(arguments[0])
                .setTopics(arguments[1])
                .setStartingOffsets(OffsetsInitializer.earliest())
                .setBounded(OffsetsInitializer.latest())
                .setDeserializer(new Shrink())
                .setProperty("isolation.level", "read_committed")
                .setProperty("max.poll.records", "1000")
                .setProperty("receive.buffer.bytes", "-1")
                .setProperty("check.crcs", "false")
                .setProperty("fetch.max.wait.ms", "10")
                .setProperty("enable.metrics.push", "false")
                .setProperty("register.consumer.metrics", "false")
                .setProperty("commit.offsets.on.checkpoint", "false")
                .build();
        int threads = Integer.parseInt(arguments[2]);
        var flink = StreamExecutionEnvironment.createLocalEnvironment(threads, settings(Path.of(arguments[3])));
        flink.fromSource(source, WatermarkStrategy.noWatermarks(), "deliveries")
                .keyBy(bytes -> new String(bytes, 2, ByteBuffer.wrap(bytes).getChar(), ISO_8859_1), Types.STRING)
                .process(new Fold(), Types.VOID);
        flink.execute("orders");
        System.out.println(Fold.ALL);
        System.exit(0);
    }

    private static Configuration settings(Path folder) {
        var settings = new Configuration();
        for (String address : List.of("rest.address", "rest.bind-address", "jobmanager.rpc.address",
                "jobmanager.bind-host", "taskmanager.host", "taskmanager.bind-host")) {
            settings.setString(address, "127.0.0.1");
        }
        settings.setString("io.tmp.dirs", folder.toString());
        settings.setString("state.backend.type", "hashmap");
        settings.setString("execution.checkpointing.mode", "EXACTLY_ONCE");
        settings.setString("execution.checkpointing.interval", "10 s");
        settings.setString("execution.checkpointing.dir", folder.resolve("checkpoints").toUri().toString());
        settings.setString("execution.checkpointing.externalized-checkpoint-retention", "RETAIN_ON_CANCELLATION");
        settings.setString("restart-strategy.type", "none");
        settings.setString("pipeline.object-reuse", "true");
        settings.setString("pipeline.generic-types", "false");
        settings.setString("taskmanager.memory.segment-size", "128 kb");
        settings.setString("taskmanager.memory.network.min", "16 mb");
        settings.setString("taskmanager.memory.network.max", "16 mb");
        return settings;
    }

    private static final class Shrink implements KafkaRecordDeserializationSchema<byte[]> {
        @Override
        public void deserialize(ConsumerRecord<byte[], byte[]> record, Collector<byte[]> out) {
            Event event = EventParser.parse(record.value());
            var to = ByteBuffer.allocate(2 + record.key().length + event.size());
            out.collect(event.write(Event.writeText(to, record.key())).array());
        }

        @Override
        public TypeInformation<byte[]> getProducedType() {
            return BYTE_PRIMITIVE_ARRAY_TYPE_INFO;
        }
    }
}
