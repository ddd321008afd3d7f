"""The orders that workers get for a stage's steps."""

from jfmerge.cluster.block_orders import BlockId, Call, Drop, Planner, Send, history_of_live_blocks

A, B, C, D, E = map(BlockId, range(5))


def call(position, result, *args):
    return Call(abs, args, position, result, True)


def test_blocks_stay_where_they_were_made_and_are_sent_to_a_worker_only_once():
    planner, made = Planner(2), [call(0, A), call(1, B), call(2, C)]
    assert planner.orders([made]) == [[made[0], made[2]], [made[1]]]
    used = [call(0, None, A), call(1, None, B, A), call(2, None, C, A)]
    assert planner.orders([used]) == [[Send(A, 1), used[0], used[2]], [used[1]]]
    assert planner.orders([used[1:2], Drop(A), Drop(C)]) == [[Drop(A), Drop(C)], [used[1], Drop(A)]]


def test_every_worker_sends_before_it_waits():
    made, swapped = [call(0, A), call(1, B)], [call(0, C, B), call(1, D, A)]
    assert Planner(2).orders([made, swapped]) == [
        [made[0], Send(A, 1), swapped[0]],
        [made[1], Send(B, 0), swapped[1]],
    ]


def test_only_what_leads_to_the_blocks_in_use_is_made():
    chain, aside = [call(0, A), call(0, B, A), call(0, E, B)], [call(0, C, A), call(0, D, C)]
    events = [chain[:1], aside[:1], chain[1:2], aside[1:], *map(Drop, (A, C, D)), chain[2:]]
    assert Planner(1).orders(events) == [[chain[0], chain[1], Drop(A), chain[2]]]


def test_the_history_keeps_only_what_new_actors_need():
    chain, aside = [call(0, A), call(1, B, A)], call(0, C, A)
    events = [chain[:1], [aside], chain[1:], Drop(C), Drop(A)]
    history = history_of_live_blocks(events)
    assert history == [chain[:1], chain[1:], Drop(A)]
    assert Planner(2).orders(history) == Planner(2).orders(events)
    assert history_of_live_blocks([*history, Drop(B)]) == []
