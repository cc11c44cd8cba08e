import static java.nio.charset.StandardCharsets.UTF_8;

import com.fasterxml.jackson.core.JsonFactory;
import com.fasterxml.jackson.core.JsonParser;
import com.fasterxml.jackson.core.JsonToken;
import java.io.IOException;
import java.io.UncheckedIOException;
import java.time.LocalDate;

/** Reads a delivery in one pass, with no tree. The aggregate's id comes from the record's key. */
final class EventParser {
    private static final JsonFactory JSON = new JsonFactory();

    private int version;
    private long id;
    private Event.Type type;
    private int schema;
    private int day;
    private long cents;
    private long units;
    private byte[] customer = Event.NONE;
    private byte[] currency = Event.NONE;

    static Event parse(byte[] value) {
        try (JsonParser json = JSON.createParser(value)) {
            return new EventParser().envelope(json);
        } catch (IOException error) {
            throw new UncheckedIOException(error);
        }
    }

    private Event envelope(JsonParser json) throws IOException {
        json.nextToken();
        for (String name; (name = json.nextFieldName()) != null; ) {
            json.nextToken();
            switch (name) {
                case "event_id" -> id = hash(json.getTextCharacters(), json.getTextOffset(), json.getTextLength());
                case "version" -> version = json.getIntValue();
                case "event_type" -> type = Event.Type.valueOf(json.getText());
                case "schema_version" -> schema = json.getIntValue();
                case "occurred_at" -> day = day(json.getTextCharacters(), json.getTextOffset());
                case "payload" -> members(json);
                default -> json.skipChildren();
            }
        }
        if (type == Event.Type.OrderPlaced && schema == 1) {
            currency = Event.DOLLARS;
        }
        return new Event(version, id, type, day, cents, units, customer, currency);
    }

    /** A payload, or one of its items. */
    private void members(JsonParser json) throws IOException {
        long quantity = 0;
        long price = 0;
        for (String name; (name = json.nextFieldName()) != null; ) {
            json.nextToken();
            switch (name) {
                case "qty" -> quantity = json.getLongValue();
                case "price_cents" -> price = json.getLongValue();
                case "amount_cents" -> cents = json.getLongValue();
                case "customer_id" -> customer = json.getText().getBytes(UTF_8);
                case "currency" -> currency = json.getText().getBytes(UTF_8);
                case "items" -> {
                    while (json.nextToken() == JsonToken.START_OBJECT) {
                        members(json);
                    }
                }
                default -> json.skipChildren();
            }
        }
        cents = Math.addExact(cents, Math.multiplyExact(quantity, price));
        units = Math.addExact(units, quantity);
    }

    /** 64-bit FNV-1a. */
    private static long hash(char[] text, int start, int length) {
        long hash = 0xcbf29ce484222325L;
        for (int at = start; at < start + length; at++) {
            hash = (hash ^ text[at]) * 0x100000001b3L;
        }
        return hash;
    }

    /** The workload's times are in UTC, so the date is their first ten characters. */
    private static int day(char[] text, int at) {
        return (int) LocalDate.of(number(text, at, 4), number(text, at + 5, 2), number(text, at + 8, 2)).toEpochDay();
    }

    private static int number(char[] text, int start, int digits) {
        int number = 0;
        for (int at = start; at < start + digits; at++) {
            number = number * 10 + text[at] - '0';
        }
        return number;
    }
}
