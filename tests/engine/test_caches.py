from xlarray.engine.caches import sized_cache


def test_the_newest_results_are_kept_up_to_a_size():
    made = []

    @sized_cache(lambda _, size: size, 10)
    def zeros(size):
        made.append(size)
        return bytes(size)

    for size in 4, 5, 4, 11, 11, 5, 3, 5, 4:
        assert zeros(size) == bytes(size)
    assert made == [4, 5, 11, 11, 3, 4]
