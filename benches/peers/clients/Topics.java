import java.util.List;
import java.util.Map;
import java.util.concurrent.Callable;
import java.util.concurrent.ExecutionException;
import java.util.stream.Collectors;
import org.apache.kafka.clients.admin.Admin;
import org.apache.kafka.clients.admin.NewTopic;
import org.apache.kafka.clients.admin.OffsetSpec;
import org.apache.kafka.common.TopicPartition;
import org.apache.kafka.common.errors.UnknownTopicOrPartitionException;

/**
 * Topics BROKERS describe|renew|drop NAME...
 *
 * <p>`describe` prints the id and the number of records of each topic that exists. `renew` leaves them new and empty.
 */
public final class Topics {
    private static final int PARTITIONS = 4;

    public static void main(String[] arguments) throws Exception {
        List<String> names = List.of(arguments).subList(2, arguments.length);
        try (Admin admin = Admin.create(Map.of("bootstrap.servers", arguments[0], "retry.backoff.ms", 20))) {
            var existing = admin.listTopics().names().get().stream().filter(names::contains).toList();
            switch (arguments[1]) {
                case "describe" -> {
                    for (String name : existing) {
                        System.out.println(describe(admin, name));
                    }
                }
                case "drop" -> admin.deleteTopics(existing).all().get();
                case "renew" -> {
                    admin.deleteTopics(existing).all().get();
                    for (String name : names) {
                        admin.createTopics(List.of(new NewTopic(name, PARTITIONS, (short) 1))).all().get();
                        onceKnown(() -> describe(admin, name));
                    }
                }
                default -> throw new IllegalArgumentException(arguments[1]);
            }
        }
    }

    private static String describe(Admin admin, String name) throws Exception {
        var topic = admin.describeTopics(List.of(name)).allTopicNames().get().get(name);
        var ends = topic.partitions().stream().collect(
                Collectors.toMap(part -> new TopicPartition(name, part.partition()), part -> OffsetSpec.latest()));
        long records = admin.listOffsets(ends).all().get().values().stream().mapToLong(end -> end.offset()).sum();
        return topic.topicId() + " " + records;
    }

    /** A broker learns of a new topic a moment after the controller has made it. */
    private static void onceKnown(Callable<?> request) throws Exception {
        for (int attempt = 0; ; attempt++) {
            try {
                request.call();
                return;
            } catch (ExecutionException error) {
                if (attempt == 500 || !(error.getCause() instanceof UnknownTopicOrPartitionException)) {
                    throw error;
                }
                Thread.sleep(20);
            }
        }
    }
}
