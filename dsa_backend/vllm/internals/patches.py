"""Every change that the backend makes inside vLLM.

docs/development/vllm.md says why no public hook serves in place of each.
"""

import functools
import inspect
from collections.abc import Callable, Iterable
from typing import Any

from dsa_backend.vllm.internals import names, release

Hook = Callable[[Any], None]
Predicate = Callable[[Any], bool]


def register_backend(name: str, class_path: str, check_config: Hook, prepare_worker: Hook) -> None:
    """Add the backend's name, and show the hooks every engine's configuration and every worker.

    Some models never ask for their attention backend, so only the configuration shows that the
    user selected one.
    """
    try:
        from vllm.config import VllmConfig
        from vllm.v1.attention.backends import registry
        from vllm.v1.worker.worker_base import WorkerWrapperBase

        if name in registry.AttentionBackendEnum.__members__:
            return
        verify_config = VllmConfig.try_verify_and_update_config
        init_device = WorkerWrapperBase.init_device
        member = registry.AttentionBackendEnum.register(name, class_path)
    except (ImportError, AttributeError) as error:
        # Raising here would stop engines that select another backend too.
        names.logger.warning("The %s attention backend needs %s: %s", name, release.NEEDED, error)
        return

    @functools.wraps(verify_config)
    def verify_with_backend(config: Any) -> None:
        check_config(config)
        verify_config(config)

    @functools.wraps(init_device)
    def init_device_with_backend(worker: Any) -> None:
        init_device(worker)
        prepare_worker(worker.worker)

    VllmConfig.try_verify_and_update_config = verify_with_backend
    WorkerWrapperBase.init_device = init_device_with_backend
    # A spawned process unpickles its configuration before it loads any plugin.
    registration = (name, class_path, check_config, prepare_worker)
    member.__reduce_ex__ = lambda protocol: (_unpickle_backend, registration)


def replace_indexer(indexer: Any, select: Callable[..., None], cache_backend: type) -> None:
    """Make one layer call `select(pages, q, weights, indices)` in place of vLLM's indexer."""
    replace_cache_backend(indexer.k_cache, cache_backend)
    indexer.k_cache.dsa_select = select


def replace_cache_backend(cache: Any, backend: type) -> None:
    cache.get_attn_backend = lambda: backend


@functools.cache
def substitute(name: str, ours: Callable[..., Any], is_selected: Predicate) -> None:
    """Make models that select the backend build `ours` in place of `name`, with keywords only."""
    stock, get_config = release.checked(name), names.resolve("get_current_vllm_config")

    @functools.wraps(stock, updated=())
    def dispatch(*arguments: Any, **options: Any) -> Any:
        if is_selected(get_config()):
            return ours(**inspect.signature(stock).bind(*arguments, **options).arguments)
        return stock(*arguments, **options)

    names.rebind(name, dispatch)


@functools.cache
def rename_weights(model: str, rename: Callable[[str], str]) -> None:
    """Make a model class load each weight under `rename(name)`, which must keep vLLM's names."""
    owner = release.checked(model)
    stock = owner.load_weights

    @functools.wraps(stock)
    def load_weights(self: Any, weights: Iterable[tuple[str, Any]]) -> Any:
        return stock(self, ((rename(name), weight) for name, weight in weights))

    owner.load_weights = load_weights


@functools.cache
def keep_fp32_index_scales(name: str, our_metadata: type) -> None:
    """On SM100, vLLM's writers store an index key's scale as four E8M0 bytes, for DeepGEMM."""
    if not release.checked(name)():
        return
    is_stepping = names.resolve("is_forward_context_available")
    get_step = names.resolve("get_forward_context")

    def uses_mx_scales() -> bool:
        step = get_step().attn_metadata if is_stepping() else None
        return isinstance(step, dict) and our_metadata not in map(type, step.values())

    names.rebind(name, uses_mx_scales)


@functools.cache
def wrap(name: str, wrapper: Callable[..., Any]) -> None:
    """Make the whole process call `wrapper(stock, ...)`."""
    stock = release.checked(name)
    names.rebind(name, functools.wraps(stock)(functools.partial(wrapper, stock)))


def follow(owner: Any, name: str, then: Callable[..., None]) -> None:
    """Have one object's method also call `then`, with the same arguments."""
    stock = getattr(owner, name)

    @functools.wraps(stock)
    def followed(*arguments: Any, **options: Any) -> Any:
        result = stock(*arguments, **options)
        then(*arguments, **options)
        return result

    setattr(owner, name, followed)


def _unpickle_backend(name: str, *registration: Any) -> Any:
    from vllm.v1.attention.backends.registry import AttentionBackendEnum

    register_backend(name, *registration)
    return AttentionBackendEnum[name]
