// anygpu.h for C#, on .NET 8 or later, with AllowUnsafeBlocks.

#nullable enable
using System;
using System.Buffers;
using System.Collections.Generic;
using System.Runtime.InteropServices;

namespace AnyGpu;

public enum Status
{
    Ok, BadArgument, NoGpu, BadSize, SmallBuffer, BadWeights, BadValue, Overflow, OutOfMemory,
    DeviceLost, DeviceFailed, NotPrepared, NotRecordable,
}

public sealed class AnyGpuException(Status status, string? message) : Exception(message)
{
    public Status Status { get; } = status;
}

/// <summary>The fields of anygpu_options that have these names.</summary>
public sealed record Options
{
    public string? Device { get; init; }
    public string? Weights { get; init; }
    public string? Cache { get; init; }
    public string? Without { get; init; }
    public Session? Share { get; init; }
}

/// <summary>Dense elements of the type that the model declares. They are not copied.</summary>
public sealed record Input(string Name, Func<MemoryHandle> Pin, long Bytes, long[] Shape)
{
    public static unsafe Input Of<T>(string name, ReadOnlyMemory<T> data, params long[] shape)
        where T : unmanaged => new(name, data.Pin, (long)data.Length * sizeof(T), shape);

    public static Input Of<T>(string name, T[] data, params long[] shape)
        where T : unmanaged => Of(name, new ReadOnlyMemory<T>(data), shape);
}

/// <summary>It lies in the session's memory, and lasts until the next run.</summary>
public sealed unsafe class Output
{
    readonly Session session;
    readonly Session.Tensor tensor;
    readonly long run;

    internal Output(Session session, Session.Tensor tensor)
    {
        (this.session, this.tensor, run) = (session, tensor, session.Runs);
        Shape = new ReadOnlySpan<long>(tensor.Shape, tensor.Rank).ToArray();
    }

    public long[] Shape { get; }

    public ReadOnlySpan<T> AsSpan<T>() where T : unmanaged
    {
        ObjectDisposedException.ThrowIf(run != session.Runs, this);
        return new(tensor.Data, checked((int)(tensor.Bytes / (nuint)sizeof(T))));
    }
}

/// <summary>A model on a GPU, for one thread at a time.</summary>
public sealed unsafe class Session : IDisposable
{
    const int MaxRank = 8;

    internal struct Tensor
    {
        public nint Name;
        public void* Data;
        public nuint Bytes;
        public int Rank;
        public fixed long Shape[MaxRank];
    }

    struct NativeOptions
    {
        public nint Device, Weights, Cache, Without, WeightsData, WeightsBytes;
        public nint Share, Vulkan, Direct3D;
        public uint Frames;
    }

    // Texts in UTF-8, and pinned memory, for as long as a call takes.
    sealed class Arguments : IDisposable
    {
        readonly List<nint> texts = [];
        readonly List<MemoryHandle> pins = [];

        public nint Text(string? text)
        {
            texts.Add(Marshal.StringToCoTaskMemUTF8(text));
            return texts[^1];
        }

        public void* Pin(Input input)
        {
            pins.Add(input.Pin());
            return pins[^1].Pointer;
        }

        public void Dispose()
        {
            texts.ForEach(Marshal.FreeCoTaskMem);
            pins.ForEach(pin => pin.Dispose());
        }
    }

    readonly nint library;
    readonly delegate* unmanaged<nint, Tensor*, nuint, Tensor*, nuint, Status> run;
    readonly List<string> outputNames = [];
    nint handle;

    internal long Runs { get; private set; }
    public string DeviceName => Describe("anygpu_device_name");
    public string ProfileName => Describe("anygpu_profile_name");

    /// <param name="model">The export's name, such as "upscaler".</param>
    /// <param name="library">The library's name or path, if that is not the model's name.</param>
    public Session(string model, Options options, string? library = null)
    {
        this.library = NativeLibrary.Load(library ?? model, typeof(Session).Assembly, null);
        run = (delegate* unmanaged<nint, Tensor*, nuint, Tensor*, nuint, Status>)Find("anygpu_run");
        if (options.Share is { } other && other.library != this.library)
            throw new ArgumentException("sessions that share a device must be of one library");
        using var arguments = new Arguments();
        var native = new NativeOptions
        {
            Device = arguments.Text(options.Device),
            Weights = arguments.Text(options.Weights),
            Cache = arguments.Text(options.Cache),
            Without = arguments.Text(options.Without),
            Share = options.Share?.Handle ?? 0,
        };
        nint found = Find($"{model}_model"), opened;
        var open = (delegate* unmanaged<nint, NativeOptions*, nint*, Status>)Find("anygpu_open");
        Check(open(found, &native, &opened));
        handle = opened;
        var output = (delegate* unmanaged<nint, nuint, nint*>)Find("anygpu_output");
        for (nint* info; (info = output(found, (nuint)outputNames.Count)) != null;)
            outputNames.Add(Marshal.PtrToStringUTF8(*info)!);
    }

    nint Handle => handle != 0 ? handle : throw new ObjectDisposedException(nameof(Session));

    nint Find(string name) => NativeLibrary.GetExport(library, name);

    string Describe(string function) =>
        Marshal.PtrToStringUTF8(((delegate* unmanaged<nint, nint>)Find(function))(Handle))!;

    void Check(Status status)
    {
        if (status == Status.Ok) return;
        nint message = ((delegate* unmanaged<nint>)Find("anygpu_last_error"))();
        throw new AnyGpuException(status, Marshal.PtrToStringUTF8(message));
    }

    static Tensor TensorOf(nint name, void* data, long bytes, ReadOnlySpan<long> shape)
    {
        var tensor = new Tensor { Name = name, Data = data, Bytes = (nuint)bytes };
        shape.CopyTo(new Span<long>(tensor.Shape, MaxRank));
        tensor.Rank = shape.Length;
        return tensor;
    }

    Output[] Run(ReadOnlySpan<Tensor> inputs, IReadOnlyList<string> names, Arguments arguments)
    {
        var outputs = new Tensor[names.Count];
        for (int i = 0; i < outputs.Length; i++) outputs[i].Name = arguments.Text(names[i]);
        Runs++;
        fixed (Tensor* given = inputs, wanted = outputs)
            Check(run(Handle, given, (nuint)inputs.Length, wanted, (nuint)outputs.Length));
        return Array.ConvertAll(outputs, tensor => new Output(this, tensor));
    }

    /// <summary>Gives the outputs of these names, or else all.</summary>
    public Output[] Run(IReadOnlyList<Input> inputs, IReadOnlyList<string>? outputs = null)
    {
        using var arguments = new Arguments();
        var tensors = new Tensor[inputs.Count];
        for (int i = 0; i < tensors.Length; i++)
        {
            Input each = inputs[i];
            nint name = arguments.Text(each.Name);
            tensors[i] = TensorOf(name, arguments.Pin(each), each.Bytes, each.Shape);
        }
        return Run(tensors, outputs ?? outputNames, arguments);
    }

    /// <summary>For a model with one input.</summary>
    public Output[] Run<T>(ReadOnlySpan<T> input, params long[] shape) where T : unmanaged
    {
        using var arguments = new Arguments();
        fixed (T* data = input)
        {
            Tensor only = TensorOf(0, data, (long)input.Length * sizeof(T), shape);
            return Run([only], outputNames, arguments);
        }
    }

    public void Dispose()
    {
        Runs++;
        ((delegate* unmanaged<nint, Status>)Find("anygpu_close"))(handle);
        handle = 0;
    }
}
