//! The calls of librdkafka that its Rust wrapper lacks: topic ids, and reading a queue's messages in one go.
//!
//! The wrapper takes a lock, two clock readings and an allocation for each message, and does not say
//! which topic or offset an end or an error is about.

#![allow(unsafe_code)]

use std::ffi::{CStr, CString, c_int, c_void};
use std::ptr::{null, null_mut};
use std::time::{Duration, Instant};

use rdkafka::TopicPartitionList;
use rdkafka::bindings::*;
use rdkafka::consumer::Consumer;
use rdkafka::error::RDKafkaErrorCode as Code;
use rdkafka::types::RDKafkaAdminOp as AdminOp;

use super::Client;

/// How long a request may take while connections fail.
const FAILING_TIMEOUT: Duration = Duration::from_secs(2);

/// An object of the library's, and the function that frees it.
struct Owned<T>(*mut T, unsafe extern "C" fn(*mut T));

impl<T> Drop for Owned<T> {
    fn drop(&mut self) {
        if !self.0.is_null() {
            // SAFETY: the pointer came from the constructor that belongs to this destructor, and is freed once.
            unsafe { (self.1)(self.0) }
        }
    }
}

fn handle(client: &Client) -> *mut rd_kafka_t {
    client.consumer.client().native_ptr()
}

fn name(text: &str) -> Result<CString, Code> {
    CString::new(text).map_err(|_| Code::InvalidArgument)
}

fn checked(code: rd_kafka_resp_err_t) -> Result<(), Code> {
    Some(Code::from(code)).filter(|code| *code != Code::NoError).map_or(Ok(()), Err)
}

/// # Safety
/// `start` is null, or points at `count` items that outlive `'a`.
unsafe fn slice<'a, T>(start: *const T, count: usize) -> Option<&'a [T]> {
    (!start.is_null()).then(|| unsafe { std::slice::from_raw_parts(start, count) })
}

/// Sends an administrative request, and waits for its result.
fn ask(
    client: &Client,
    timeout: Duration,
    send: impl FnOnce(*mut rd_kafka_t, *mut rd_kafka_AdminOptions_t, *mut rd_kafka_queue_t),
) -> Result<Owned<rd_kafka_event_t>, Code> {
    // SAFETY: the client outlives the call, and the library copies the options and counts references to the queue.
    unsafe {
        let queue = Owned(rd_kafka_queue_new(handle(client)), rd_kafka_queue_destroy);
        let options = Owned(
            rd_kafka_AdminOptions_new(handle(client), AdminOp::RD_KAFKA_ADMIN_OP_ANY),
            rd_kafka_AdminOptions_destroy,
        );
        checked(rd_kafka_AdminOptions_set_request_timeout(options.0, timeout.as_millis() as c_int, null_mut(), 0))?;
        send(handle(client), options.0, queue.0);
        let started = Instant::now();
        let limit = || if client.context().is_failing() { FAILING_TIMEOUT } else { 2 * timeout };
        while started.elapsed() < limit() && !client.context().is_refused() {
            let event = Owned(rd_kafka_queue_poll(queue.0, 100), rd_kafka_event_destroy);
            if !event.0.is_null() {
                return checked(rd_kafka_event_error(event.0)).map(|()| event);
            }
        }
        Err(if client.context().is_refused() { Code::Authentication } else { Code::OperationTimedOut })
    }
}

/// A topic's id and its number of partitions.
type Described = Result<(String, usize), Code>;

/// In the order of `topics`.
pub(super) fn describe(client: &Client, topics: &[String], timeout: Duration) -> Result<Vec<Described>, Code> {
    let names = topics.iter().map(|topic| name(topic)).collect::<Result<Vec<_>, _>>()?;
    let mut pointers: Vec<_> = names.iter().map(|name| name.as_ptr()).collect();
    // SAFETY: the library copies the names. The descriptions belong to the event, which outlives their use.
    unsafe {
        let asked = Owned(
            rd_kafka_TopicCollection_of_topic_names(pointers.as_mut_ptr(), pointers.len()),
            rd_kafka_TopicCollection_destroy,
        );
        let event =
            ask(client, timeout, |client, options, queue| rd_kafka_DescribeTopics(client, asked.0, options, queue))?;
        let mut count = 0;
        let first = rd_kafka_DescribeTopics_result_topics(rd_kafka_event_DescribeTopics_result(event.0), &mut count);
        let answers = slice(first, count).unwrap_or_default();
        let describe = |name: &CString| {
            let answer =
                answers.iter().find(|answer| CStr::from_ptr(rd_kafka_TopicDescription_name(**answer)) == &**name);
            let (answer, mut partitions) = (*answer.ok_or(Code::UnknownTopicOrPartition)?, 0);
            checked(rd_kafka_error_code(rd_kafka_TopicDescription_error(answer)))?;
            rd_kafka_TopicDescription_partitions(answer, &mut partitions);
            let id = rd_kafka_TopicDescription_topic_id(answer);
            let id = format!(
                "{:016x}{:016x}",
                rd_kafka_Uuid_most_significant_bits(id),
                rd_kafka_Uuid_least_significant_bits(id)
            );
            if partitions == 0 { Err(Code::LeaderNotAvailable) } else { Ok((id, partitions)) }
        };
        Ok(names.iter().map(describe).collect())
    }
}

pub(super) fn create(
    client: &Client,
    topic: &str,
    partitions: Option<usize>,
    settings: &[(&str, &str)],
    timeout: Duration,
) -> Result<(), Code> {
    let (topic, partitions) = (name(topic)?, partitions.map_or(-1, |count| count as c_int));
    // SAFETY: the library copies the topic. The results belong to the event, which outlives their use.
    unsafe {
        let mut new =
            Owned(rd_kafka_NewTopic_new(topic.as_ptr(), partitions, -1, null_mut(), 0), rd_kafka_NewTopic_destroy);
        for (setting, value) in settings {
            checked(rd_kafka_NewTopic_set_config(new.0, name(setting)?.as_ptr(), name(value)?.as_ptr()))?;
        }
        let event = ask(client, timeout, |client, options, queue| {
            rd_kafka_CreateTopics(client, &mut new.0, 1, options, queue)
        })?;
        let mut count = 0;
        let first = rd_kafka_CreateTopics_result_topics(rd_kafka_event_CreateTopics_result(event.0), &mut count);
        slice(first, count)
            .unwrap_or_default()
            .iter()
            .try_for_each(|result| checked(rd_kafka_topic_result_error(*result)))
    }
}

/// Of one partition.
pub(super) fn delete_records(client: &Client, before: &TopicPartitionList, timeout: Duration) -> Result<(), Code> {
    // SAFETY: the library copies the list and the request. The results belong to the event, which outlives their use.
    unsafe {
        let mut request = Owned(rd_kafka_DeleteRecords_new(before.ptr()), rd_kafka_DeleteRecords_destroy);
        let event = ask(client, timeout, |client, options, queue| {
            rd_kafka_DeleteRecords(client, &mut request.0, 1, options, queue)
        })?;
        let results = &*rd_kafka_DeleteRecords_result_offsets(rd_kafka_event_DeleteRecords_result(event.0));
        slice(results.elems, results.cnt as usize).unwrap_or_default().iter().try_for_each(|result| checked(result.err))
    }
}

/// Valid while its callback runs.
pub struct Message<'a>(&'a rd_kafka_message_t);

impl<'a> Message<'a> {
    #[inline]
    pub fn key(&self) -> Option<&'a [u8]> {
        // SAFETY: the message owns its key.
        unsafe { slice(self.0.key.cast(), self.0.key_len) }
    }

    #[inline]
    pub fn value(&self) -> Option<&'a [u8]> {
        // SAFETY: the message owns its value.
        unsafe { slice(self.0.payload.cast(), self.0.len) }
    }

    /// In milliseconds.
    #[inline]
    pub fn timestamp(&self) -> Option<i64> {
        // SAFETY: the message is valid, and the kind of timestamp may be left out.
        Some(unsafe { rd_kafka_message_timestamp(self.0, null_mut()) }).filter(|time| *time != -1)
    }

    /// Each header's name and value.
    pub fn headers(&self) -> impl Iterator<Item = (&'a [u8], Option<&'a [u8]>)> {
        let mut headers = null_mut();
        // SAFETY: the message owns its headers, and they are read only if it has any.
        let has_headers = checked(unsafe { rd_kafka_message_headers(self.0, &mut headers) }).is_ok();
        (0..if has_headers { usize::MAX } else { 0 }).map_while(move |index| unsafe {
            let (mut name, mut value, mut size) = (null(), null(), 0);
            checked(rd_kafka_header_get_all(headers, index, &mut name, &mut value, &mut size)).ok()?;
            Some((CStr::from_ptr(name).to_bytes(), slice(value.cast(), size)))
        })
    }
}

/// What a partition brings.
pub enum Event<'a> {
    /// At this offset.
    Message(i64, Message<'a>),
    /// Nothing more is committed below this offset.
    End(i64),
    Failed(Code),
}

/// Reads partitions from given offsets.
pub struct Session<'a> {
    topics: Vec<Owned<rd_kafka_topic_t>>,
    queue: Owned<rd_kafka_queue_t>,
    /// The position of the topic, and the partition.
    started: Vec<(usize, i32)>,
    _client: &'a Client,
}

impl<'a> Session<'a> {
    pub fn new(client: &'a Client, topics: &[String]) -> Result<Session<'a>, Code> {
        // SAFETY: the client outlives the session, and the library copies the names.
        let open = |topic: &String| unsafe {
            let topic =
                Owned(rd_kafka_topic_new(handle(client), name(topic)?.as_ptr(), null_mut()), rd_kafka_topic_destroy);
            if topic.0.is_null() { Err(rd_kafka_last_error().into()) } else { Ok(topic) }
        };
        let topics = topics.iter().map(open).collect::<Result<_, Code>>()?;
        // SAFETY: as above.
        let queue = Owned(unsafe { rd_kafka_queue_new(handle(client)) }, rd_kafka_queue_destroy);
        Ok(Session { topics, queue, started: Vec::new(), _client: client })
    }

    pub fn start(&mut self, topic: usize, partition: usize, offset: i64) -> Result<(), Code> {
        // SAFETY: the topic and the queue live as long as the session, which stops the partition first.
        unsafe {
            if rd_kafka_consume_start_queue(self.topics[topic].0, partition as i32, offset, self.queue.0) != 0 {
                return Err(rd_kafka_last_error().into());
            }
        }
        self.started.push((topic, partition as i32));
        Ok(())
    }

    pub fn stop(&mut self, topic: usize, partition: usize) {
        for (topic, partition) in self.started.extract_if(.., |started| *started == (topic, partition as i32)) {
            // SAFETY: the partition was started, and is stopped once.
            unsafe { rd_kafka_consume_stop(self.topics[topic].0, partition) };
        }
    }

    /// Waits for something to arrive, and hands over all that has, each with its topic's position and its partition.
    pub fn serve<F: FnMut(usize, usize, Event)>(&mut self, timeout: Duration, take: F) {
        unsafe extern "C" fn call<F: FnMut(usize, usize, Event)>(message: *mut rd_kafka_message_t, state: *mut c_void) {
            // SAFETY: `state` is the pair below, and the library keeps the message until this returns.
            let ((topics, take), message) =
                unsafe { (&mut *state.cast::<(&[Owned<rd_kafka_topic_t>], F)>(), &*message) };
            let Some(topic) = topics.iter().position(|topic| topic.0 == message.rkt) else { return };
            let event = match message.err {
                rd_kafka_resp_err_t::RD_KAFKA_RESP_ERR_NO_ERROR => Event::Message(message.offset, Message(message)),
                rd_kafka_resp_err_t::RD_KAFKA_RESP_ERR__PARTITION_EOF => Event::End(message.offset),
                code => Event::Failed(code.into()),
            };
            take(topic, message.partition.max(0) as usize, event);
        }
        let mut state = (&self.topics[..], take);
        // SAFETY: the callback runs on this thread, before the call returns.
        unsafe {
            rd_kafka_consume_callback_queue(
                self.queue.0,
                timeout.as_millis() as c_int,
                Some(call::<F>),
                (&raw mut state).cast(),
            )
        };
    }
}

impl Drop for Session<'_> {
    fn drop(&mut self) {
        while let Some(&(topic, partition)) = self.started.last() {
            self.stop(topic, partition as usize);
        }
    }
}
