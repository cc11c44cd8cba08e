// count BROKERS TOPIC THREADS: reads a topic to its end, and prints its records and the bytes of their values.
#include <librdkafka/rdkafka.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>

enum { PARTITIONS = 4, BATCH = 1024 };

static const char *brokers, *topic_name;
static int threads;
static atomic_long all_records, all_bytes;

static void fail(const char *reason) {
    fprintf(stderr, "%s\n", reason);
    exit(1);
}

static rd_kafka_t *open_consumer(void) {
    const char *settings[][2] = {
        {"bootstrap.servers", brokers},  {"enable.partition.eof", "true"},  {"fetch.wait.max.ms", "10"},
        {"fetch.queue.backoff.ms", "1"}, {"queued.min.messages", "100000"}, {"enable.metrics.push", "false"},
    };
    char error[512];
    rd_kafka_conf_t *conf = rd_kafka_conf_new();
    for (size_t at = 0; at < sizeof settings / sizeof *settings; at++)
        if (rd_kafka_conf_set(conf, settings[at][0], settings[at][1], error, sizeof error)) fail(error);
    rd_kafka_t *consumer = rd_kafka_new(RD_KAFKA_CONSUMER, conf, error, sizeof error);
    if (!consumer) fail(error);
    return consumer;
}

static void *read_share(void *share) {
    rd_kafka_t *consumer = open_consumer();
    rd_kafka_topic_t *topic = rd_kafka_topic_new(consumer, topic_name, NULL);
    rd_kafka_queue_t *queue = rd_kafka_queue_new(consumer);
    // Unasked, the partitions' leaders are only looked up on a timer.
    const struct rd_kafka_metadata *metadata;
    if (rd_kafka_metadata(consumer, 0, topic, &metadata, 30000)) fail("no metadata");
    rd_kafka_metadata_destroy(metadata);

    int unfinished = 0;
    for (int partition = (intptr_t)share; partition < PARTITIONS; partition += threads, unfinished++)
        if (rd_kafka_consume_start_queue(topic, partition, 0, queue)) fail(rd_kafka_err2str(rd_kafka_last_error()));

    long records = 0, bytes = 0;
    while (unfinished > 0) {
        rd_kafka_message_t *batch[BATCH];
        ssize_t count = rd_kafka_consume_batch_queue(queue, 10, batch, BATCH);
        for (ssize_t at = 0; at < count; at++) {
            if (batch[at]->err == RD_KAFKA_RESP_ERR__PARTITION_EOF) {
                unfinished--;
            } else if (batch[at]->err) {
                fail(rd_kafka_message_errstr(batch[at]));
            } else {
                records++;
                bytes += batch[at]->len;
            }
            rd_kafka_message_destroy(batch[at]);
        }
    }
    all_records += records;
    all_bytes += bytes;
    return NULL;
}

int main(int count, char **arguments) {
    if (count != 4) fail("usage: count BROKERS TOPIC THREADS");
    brokers = arguments[1];
    topic_name = arguments[2];
    threads = atoi(arguments[3]) < PARTITIONS ? atoi(arguments[3]) : PARTITIONS;
    pthread_t readers[PARTITIONS];
    for (intptr_t share = 0; share < threads; share++) pthread_create(&readers[share], NULL, read_share, (void *)share);
    for (int share = 0; share < threads; share++) pthread_join(readers[share], NULL);
    printf("%ld %ld\n", all_records, all_bytes);
    fflush(stdout);
    _Exit(0);
}
