"""Every change that the backend makes inside vLLM.

`plug_in` uses a public hook. docs/development/vllm.md says why none serves for the rest.
"""

import functools
import inspect
from collections.abc import Callable, Iterable
from typing import Any

from dsa_backend.vllm.internals import names, release
from dsa_backend.vllm.support import NAME, is_selected, logger

Hook = Callable[[Any], None]

_BACKEND = "dsa_backend.vllm.backend.AttentionBackend"
_plugged_in: dict[str, type] = {}  # for the engine that started last


def register_backend(check_config: Hook, prepare_worker: Hook) -> None:
    """Add the backend's name, and show the hooks every engine's configuration and every worker.

    Some models never ask for their attention backend, so only the configuration shows that the
    user selected one.
    """
    try:
        from vllm.config import VllmConfig
        from vllm.v1.attention.backends import registry
        from vllm.v1.worker.worker_base import WorkerWrapperBase

        if NAME in registry.AttentionBackendEnum.__members__:
            return
        verify_config = VllmConfig.try_verify_and_update_config
        init_device = WorkerWrapperBase.init_device
        member = registry.AttentionBackendEnum.register(NAME, _BACKEND)
    except (ImportError, AttributeError) as error:
        # Raising here would stop engines that select another backend too.
        logger.warning("The %s attention backend needs %s: %s", NAME, release.NEEDED, error)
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
    member.__reduce_ex__ = lambda protocol: (_unpickle_backend, (check_config, prepare_worker))


def replace_cache_backend(cache: Any, backend: type) -> None:
    cache.get_attn_backend = lambda: backend


def plug_in(name: str, ours: type) -> None:
    """Make models that select the backend build `ours` for a pluggable layer, by keywords."""
    stock = release.checked(name)

    # vLLM takes one subclass for the whole process, so each instance chooses what it becomes.
    def become(layer: Any, *arguments: Any, **options: Any) -> None:
        layer.__class__ = _plugged_in[name] if _is_building_ours() else stock
        layer.__init__(**inspect.signature(stock).bind(*arguments, **options).arguments)

    if name not in _plugged_in:
        stock.register_oot(type(name, (stock,), {"__init__": become}))
    _plugged_in[name] = ours


@functools.cache
def substitute(name: str, ours: Callable[..., Any]) -> None:
    """The same for a class that is not pluggable, or a function, in the module that calls it."""
    stock = release.checked(name)

    @functools.wraps(stock, updated=())
    def dispatch(*arguments: Any, **options: Any) -> Any:
        if _is_building_ours():
            return ours(**inspect.signature(stock).bind(*arguments, **options).arguments)
        return stock(*arguments, **options)

    names.rebind(name, dispatch)


def _is_building_ours() -> bool:
    return is_selected(names.resolve("get_current_vllm_config")())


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


def _unpickle_backend(*hooks: Hook) -> Any:
    from vllm.v1.attention.backends.registry import AttentionBackendEnum

    register_backend(*hooks)
    return AttentionBackendEnum[NAME]
